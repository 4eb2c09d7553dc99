"""The model types of transformers that use Conv1D, and the layers in which they use it.

A Conv1D stores its weight as [in, out], the transpose of a Linear's, and no file records that.
"""

CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
CONV1D_LAYERS = ("c_attn", "c_fc", "c_proj", "q_attn")
