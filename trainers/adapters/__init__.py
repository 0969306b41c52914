"""Fine-tuning: frozen weights, in 4 bits if asked, with small trained adapters beside them."""
