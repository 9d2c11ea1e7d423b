"""Neural models, under a real `lightning.Trainer`. Only these modules import Lightning."""
