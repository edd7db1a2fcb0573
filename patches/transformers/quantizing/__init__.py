"""Takes a model of transformers through our GPTQ solver.

choice.py is the way in for `from_pretrained(quantization_config=GPTQConfig(...))`, and conversion.py for
`compat-patches quantize`. Both lead to sequential.py.
"""
