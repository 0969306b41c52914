"""Fine-tuning freezes the weights, in 4 bits if asked, and trains small adapters beside them."""
