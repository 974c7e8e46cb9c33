"""The names of files and tensors in a folder, which are Optimum's, and the keys of a file's metadata."""

from ...outputs.declarations import ONNX_SETTINGS_KEY

OPSET = 21  # the first with 4-bit weights and scales per group

MODEL = "model.onnx"
ENCODER = "encoder_model.onnx"
DECODER = "decoder_model.onnx"
DECODER_WITH_PAST = "decoder_with_past_model.onnx"
FILES = (MODEL, ENCODER, DECODER, DECODER_WITH_PAST)

PAST, PRESENT = "past_key_values", "present"
ENCODER_MASK = "encoder_attention_mask"

WEIGHTS_KEY = "quantplan.weights"  # for each layer, the names of its integer weights
LIMITS_KEY = "quantplan.limits"  # what its inputs must meet
SETTINGS_KEY = ONNX_SETTINGS_KEY  # the dynamic axes, outputs and target that it was exported with
