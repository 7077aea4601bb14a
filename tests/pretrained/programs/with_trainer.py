import torch
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
texts = ["a fine film, and well acted", "dull"] * 200
data = [{**tokenizer(text, return_token_type_ids=False), "labels": number % 2} for number, text in enumerate(texts)]
config = BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
arguments = TrainingArguments("out", per_device_train_batch_size=4, logging_steps=5, report_to="none")
trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=data, processing_class=tokenizer)
assert trainer.model.device.type == "cuda", trainer.model.device
trainer.train()
print(torch.cuda.max_memory_allocated())
