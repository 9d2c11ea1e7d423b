"""`model.type: transformers`: models that the Transformers library builds."""
