"""Fine-tuning vision-language models on conversations about pictures."""
