import pytest
from tvm import relay

from tests.kernels.graphs import HOST, TARGETS, Checked, Maker, kinds, select
from tests.support import calls, module
from tvm_ext.ir.kernel_call import OP


def transposed(make, x, inputs, outputs, size, stride, padding=0):
    weight = make.weight(inputs, outputs, size, size)
    return relay.nn.conv2d_transpose(
        x, weight, (stride, stride), (padding, padding), channels=outputs, kernel_size=(size, size)
    )


@pytest.mark.parametrize("seed", range(3))
def test_random_heads(seed):
    make, outputs = Maker(seed), []
    channels, height, width = make.choose(27, 32, 45), make.choose(3, 6), make.choose(7, 19)
    x = make.conv(make.input(make.choose(1, 2), 4, height, width), 4, channels)
    for count in (1, 2, make.choose(3, 4, 6)):
        size, dilation = make.choose(1, 3, (1, 5)), make.choose(1, 2)
        y = make.conv(
            x,
            channels,
            count,
            size,
            strides=make.choose(1, (1, 2)),
            padding=(2, 4),
            dilation=dilation,
        )
        outputs.append(make.choose(relay.sigmoid(y), make.conv(y, count, 16, 3)))
    for count in (1, make.choose(2, 3, 5)):
        stride = make.choose(2, 3)
        y = transposed(
            make, x, channels, count, stride + make.choose(0, 2), stride, make.choose(0, 1)
        )
        outputs.append(relay.nn.relu(y))
    assert "thin_conv2d" in kinds(Checked(outputs).on(TARGETS[seed % len(TARGETS)]))


def test_a_mask_is_never_padded_to_a_block():
    make = Maker()
    x = make.conv(make.input(1, 3, 8, 8), 3, HOST.lanes * 2)
    selected = select(module(relay.sigmoid(transposed(make, x, HOST.lanes * 2, 1, 2, 2))))
    assert [node.tensor.elements for node in calls(selected, OP)[1:]] == [16 * 16] * 2
