"""Training from Python: python examples/finetune.py [key=value ...]"""

import sys

import isotrain

config = isotrain.load_config("demo", ["output=runs/from-python", "model.lora.rank=8", *sys.argv[1:]])
summary = isotrain.train(config)
print(f"Validation loss {summary['best']['val_loss']:.3f}, after step {summary['best_step']}")

answer = isotrain.load_model(config.output)
print(answer("Order: Two large mochas for Ada, please.\nTicket:", max_new_tokens=40))
