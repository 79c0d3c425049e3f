"""`data.isolate_documents`, against the stock model on one document at a time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import isotrain
from isotrain import UserError
from tests import reference
from tests.large.jobs import first_gradients, parallel
from tests.pretraining.corpora import documents, examples_of, stream_of
from tests.ranks import on_ranks
from tests.running import configure, first_step
from tests.tiny import DROPOUT

TEXTS, LENGTH = [*documents(9), "a", "a"], 37


def job(folder, model, *overrides):
    settings = f"data.max_length={LENGTH}", "data.isolate_documents=true", "train.batch_size=9"
    return configure(folder, model, *settings, *overrides, rows=[{"text": text} for text in TEXTS])


@pytest.mark.parametrize("family", ["gpt2", "mistral", "lfm2", "bloom"])
def test_no_document_sees_another_and_every_target_stays(family, tiny, tmp_path):
    stock, stream, logits, labels = reference.load_stock(tiny(family)), stream_of(TEXTS), [], []
    for block in np.split(stream, range(LENGTH, len(stream), LENGTH)):
        inputs = block[:-1]
        for document in filter(len, np.split(inputs, np.flatnonzero(inputs == 0) + 1)):
            logits.append(stock(torch.tensor(document)[None]).logits[0])
        labels.append(torch.tensor(block[1:]))
    expected = F.cross_entropy(torch.cat(logits), torch.cat(labels))
    expected.backward()
    _, loss, gradients = first_step(job(tmp_path, tiny(family)))
    assert loss == pytest.approx(expected.item(), rel=1e-6) and len(logits) > len(labels) + 5
    reference.assert_same_gradients(gradients, reference.gradients(stock))


def test_any_layout_gives_the_same_gradients_with_dropout(tiny, tmp_path):
    model = tiny(**DROPOUT["llama"])
    [expected] = first_gradients([job(tmp_path, model, "runtime.fast_path=false")])
    layouts = ["zero=3 sequence=2", "tensor=2"]
    configs = [job(tmp_path, model, *parallel(each), "runtime.micro_batch_tokens=40") for each in layouts]
    for gradients in on_ranks(4, first_gradients, configs)[0]:
        reference.assert_same_gradients(gradients, expected)


def test_it_is_refused_where_it_would_hang_or_mean_nothing(tiny, tmp_path, call):
    with pytest.raises(UserError, match=r"isolate_documents: several processes need the fast path"):
        on_ranks(2, isotrain.train, job(tmp_path, tiny("bloom")))
    with pytest.raises(UserError, match="isolate_documents: it is for plain text"):
        examples_of(configure(tmp_path, tiny(), "data.isolate_documents=true"))


def test_shards_without_the_tokenizers_eos_get_a_warning(tiny, tmp_path, caplog):
    np.save(tmp_path / "a.npy", np.arange(1, 99))
    examples_of(job(tmp_path, tiny(), f"data.train={{tokens: {tmp_path}/a.npy}}"))
    assert "the tokenizer's EOS, 0, isn't among the first 98 tokens" in caplog.text
