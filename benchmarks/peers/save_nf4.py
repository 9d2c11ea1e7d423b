"""Saves the model of `finetune_workload` in bitsandbytes' NF4. It is run as `save_nf4.py DATA FOLDER`."""

import sys

import finetune_workload as w
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
AutoModelForCausalLM.from_pretrained(w.MODEL, quantization_config=nf4).save_pretrained(sys.argv[2])
AutoTokenizer.from_pretrained(w.MODEL).save_pretrained(sys.argv[2])
