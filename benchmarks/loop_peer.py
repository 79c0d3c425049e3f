"""A plain loop over STDiT3, or over a speech LLM with cached, unpadded features.

So that the losses can be compared, isotrain supplies the starting weights and each step's inputs. That isn't timed.
"""

import argparse
import gc
import json
import time
from pathlib import Path

import torch
from measure import compile_blocks, tune_peer
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import isotrain
from isotrain.commands.job import open_task
from isotrain.data.feed import to_device
from isotrain.data.order import Order
from isotrain.engine.engine import Engine
from isotrain.engine.plan import Plan
from isotrain.models import STDiT3
from isotrain.parallel.world import World

PREPARED_STEPS = 100 if torch.cuda.is_available() else 12


class Video(nn.Module):
    def __init__(self, ours: nn.Module, config: isotrain.Config) -> None:
        super().__init__()
        self.network = STDiT3(ours.network.config)
        self.load_state_dict(ours.state_dict())

    @staticmethod
    def sample(examples, draw):
        return examples.batch([draw])[0]

    def forward(self, clips):
        queries, (_, height, width) = [clip.query for clip in clips], clips[0].query.shape
        x, y = torch.stack([q.latent for q in queries]), pad_sequence([q.caption for q in queries], True)
        mask = pad_sequence([x.new_ones(len(q.caption)) for q in queries], True)
        numbers = x.new_tensor([(q.timestep, q.fps, height, width) for q in queries]).T
        output = self.network(x, numbers[0], y[:, None], mask, None, *numbers[1:])[:, : x.shape[1]]
        return (output - torch.stack([clip.clean - clip.noise for clip in clips])).square().mean((1, 2, 3, 4)).sum()


class Speech(nn.Module):
    def __init__(self, ours: nn.Module, config: isotrain.Config) -> None:
        super().__init__()
        self.projector = ours.projector
        self.language = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
        self.language.requires_grad_(False)

    @staticmethod
    def sample(examples, draw):
        utterance, (ids, targets, _) = examples.utterance(draw), examples.texts[draw.index]
        ids = torch.tensor(ids).long()
        labels = torch.cat([torch.full((utterance.positions,), -100), ids.where(torch.tensor(targets), -100)])
        return utterance.audio[0][: utterance.frames], ids, labels

    def forward(self, samples):
        embed = self.language.get_input_embeddings()
        inputs = pad_sequence([torch.cat([self.projector([frames]), embed(ids)]) for frames, ids, _ in samples], True)
        labels = pad_sequence([labels for *_, labels in samples], True, -100)
        return self.language(inputs_embeds=inputs, labels=labels, num_items_in_batch=1, use_cache=False).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--micro", type=int, required=True)
    parser.add_argument("--compile-blocks", action="store_true")
    options = parser.parse_args()

    config = isotrain.load_config(options.work)
    task = open_task(config, World())
    (examples := task.examples("train")).prepare()
    engine = Engine(task, task.config, Plan.without_forecast(config, World()), World())
    model = {"video": Video, "speech": Speech}[config.task](engine.model, config).to(engine.device).train()
    order, steps = Order(len(examples), config.train.batch_size, config.seed, config.data.shuffle), []
    for step in range(1, PREPARED_STEPS + 1):
        draws = sorted(order.draws(step), key=examples.size)  # which saves the most padding
        samples = to_device([model.sample(examples, draw) for draw in draws], engine.device)
        steps.append((samples, sum(map(examples.weight, draws)), sum(map(examples.size, draws))))
    del engine, task
    gc.collect()

    if options.compile_blocks and config.task == "video":
        for block in [*model.network.spatial_blocks, *model.network.temporal_blocks]:
            block.compile()
    elif options.compile_blocks:
        compile_blocks(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, config.optimizer.lr, weight_decay=0, fused=True)
    with Path(config.output, "metrics.jsonl").open("w") as result:
        for samples, weight, tokens in steps:
            started, loss = time.perf_counter(), 0.0
            for first in range(0, len(samples), options.micro):
                (part := model(samples[first : first + options.micro]) / weight).backward()
                loss += part.detach()
            nn.utils.clip_grad_norm_(trained, config.optimizer.clip)
            optimizer.step()
            optimizer.zero_grad()
            line = {"loss": float(loss), "tokens": tokens, "seconds": time.perf_counter() - started}
            print(json.dumps(line), file=result, flush=True)


if __name__ == "__main__":
    tune_peer()
    main()
