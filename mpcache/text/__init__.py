"""Text as a second kind of input: its tables, SuperGLUE, tokenizers, and BERT and RoBERTa with prompts."""
