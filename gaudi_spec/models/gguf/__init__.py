"""llama.cpp's files, as the config, tokenizer and tensors of the transformers model that they were made from."""
