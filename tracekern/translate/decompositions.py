"""The ops that torch's own decompositions write in terms of ops that have rules."""

from typing import Any

from tracekern.torch_internals import get_decompositions
from tracekern.translate.rules import Rule, find_op

_NAMES = """
addcdiv addcmul deg2rad rad2deg frac heaviside isneginf isposinf logit nan_to_num sinc
special_entr special_xlog1py xlogy
celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward mish
_prelu_kernel threshold _safe_softmax
binary_cross_entropy_with_logits huber_loss mse_loss nll_loss_forward smooth_l1_loss soft_margin_loss
count_nonzero dist nansum norm trace
channel_shuffle diag_embed linalg_cross narrow_copy pixel_shuffle pixel_unshuffle rot90
slice_backward select_backward diagonal_backward unfold_backward
embedding_dense_backward _unsafe_masked_index_put_accumulate
sigmoid_backward tanh_backward softplus_backward threshold_backward silu_backward gelu_backward elu_backward
glu_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward log_sigmoid_backward
logit_backward mish_backward _prelu_kernel_backward _softmax_backward_data _log_softmax_backward_data
native_layer_norm_backward native_group_norm_backward
huber_loss_backward mse_loss_backward nll_loss_backward smooth_l1_loss_backward soft_margin_loss_backward
"""

DECOMPOSITIONS: dict[Any, Rule] = get_decompositions([find_op(name) for name in _NAMES.split()])
