"""Answers a question with nothing but Transformers: python examples/ask.py FOLDER QUESTION"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

folder, question = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
chat = [{"role": "user", "content": question}]
prompt = tokenizer.apply_chat_template(
    chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)
[ids] = model.generate(**prompt, max_new_tokens=80, do_sample=False)
print(tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True))
