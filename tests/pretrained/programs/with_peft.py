import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)
base = AutoModelForCausalLM.from_pretrained(name, device_map="auto", n_layer=1)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True))
batch = tokenizer("The garden behind the house", return_tensors="pt").to(model.device)
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
model.train()
for _ in range(3):
    model(**batch, labels=batch["input_ids"]).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained("adapter")
