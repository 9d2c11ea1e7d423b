"""Models and adapters in the formats of Transformers and PEFT. Only the Hub needs one of their libraries."""
