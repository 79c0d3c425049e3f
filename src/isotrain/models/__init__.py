"""Model architectures as plain modules. Language models need none: they are the stock classes of transformers."""
