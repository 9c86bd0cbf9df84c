"""The transformers Trainer on a small BERT classifier. Without its last argument, 5.27.1 scales the gradient up."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

set_seed(0)
examples = [{"input_ids": torch.randint(1, 50, (8,)), "labels": number % 2} for number in range(96)]
config = BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
arguments = TrainingArguments(
    output_dir="finetuned",
    per_device_train_batch_size=4,
    num_train_epochs=2,
    report_to=[],
    average_tokens_across_devices=False,
)
trainer = Trainer(model=BertForSequenceClassification(config), args=arguments, train_dataset=examples)
trainer.train()
trainer.save_model()
