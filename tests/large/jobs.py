"""Tiny models and jobs for tensor parallelism, expert parallelism and NF4."""

from functools import cache

from safetensors.torch import load_file, save_file

from tests import reference
from tests.families import save_tiny
from tests.parallel.test_layouts import gradients_at
from tests.ranks import on_ranks
from tests.running import configure
from tests.tiny import make_rows, save_model

ROWS = make_rows(7)
LORA = "model.lora={rank: 3, dropout: 0.2}"
# Small micro-batches, so that ranks have different numbers of them.
CUT = "runtime.micro_batch_tokens=40", "memory.recompute=1"


class Models:
    """Calling it gives the folder of a tiny model. Those of `tests.tiny` have an MLP of 37, which nothing divides."""

    def __init__(self, folders):
        self._new_folder = folders.mktemp

    @cache  # noqa: B019
    def __call__(self, name):
        folder = self._new_folder(name)
        if name == "dropout":
            return str(save_model("llama", folder, attention_dropout=0.2, attention_bias=True, mlp_bias=True))
        if name in ("llama", "qwen3", "gemma3_text", "phi3", "mistral", "gpt2"):
            return str(save_model(name, folder))
        if name == "moe-dropout":
            return save_tiny("qwen3_moe", folder, attention_dropout=0.2)
        if name == "idle":  # no token ever goes to the last two of its four experts
            weights = load_file(save_tiny("gpt_oss", folder) + "/model.safetensors")
            weights = {key: value.clone() for key, value in weights.items()}
            for key in weights:
                if key.endswith("router.bias"):
                    weights[key][2:] = -1e4
            save_file(weights, folder / "model.safetensors")
            return str(folder)
        return save_tiny(name, folder)


def parallel(text):
    """From `tensor=2 zero=3`."""
    return [f"parallel.{each}" for each in text.split()]


def stock_gradients(folder, rows=ROWS, model=None):
    model = model or reference.load_stock(folder)
    reference.mean_loss(model, reference.encode(folder, rows)).backward()
    return {f"network.{name}": gradient for name, gradient in reference.gradients(model).items()}


def first_gradients(configs):
    return [gradients_at(config, path="fast" if config.runtime.fast_path else "plain")[0] for config in configs]


def assert_like_one_process(size, cases, models, folder):
    """Each case is a model, a layout and further settings. Without those, the stock model gives the gradients."""
    configs = [
        configure(folder / f"split{number}", models(name), *parallel(layout), *CUT, *settings, rows=ROWS)
        for number, (name, layout, *settings) in enumerate(cases)
    ]
    wrong = {}
    for case, actual in zip(cases, on_ranks(size, first_gradients, configs)[-1], strict=True):
        name, _, *settings = case
        if settings or "dropout" in name:
            [expected] = gradients_at(configure(folder / "one", models(name), *settings, rows=ROWS))
        else:
            expected = stock_gradients(models(name))
        errors = reference.gradient_errors(actual, expected)
        if not max(errors.values()) <= 1e-5:
            wrong[case] = max(errors.items(), key=lambda each: each[1])
    assert not wrong
