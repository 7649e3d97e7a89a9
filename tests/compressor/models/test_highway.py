import pytest
import torch
from torch import nn

from onnxpress import Highway, HighwayConv2d
from onnxpress.compressor.models.zoo import get_architecture

LAYERS = {"dense": (Highway, (5, 6)), "conv": (HighwayConv2d, (5, 6, 4, 4)), "wide": (Highway, (5, 320))}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("learn_carry", [False, True])
def test_highway_output_and_gradients_equal_the_formula(kind, learn_carry):
    build, shape = LAYERS[kind]
    layer = build(shape[1], gate_bias=-1.5, activation=nn.Tanh(), learn_carry=learn_carry).double()
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    t = torch.sigmoid(layer.gate(x) - 1.5)
    expected = torch.tanh(layer.transform(x)) * t + x * (torch.sigmoid(layer.carry(x) + 1.5) if learn_carry else 1 - t)
    actual, direction = layer(x), torch.randn_like(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, [x, *layer.parameters()], direction) for y in (actual, expected))
    )


@pytest.mark.parametrize("kind", LAYERS)
def test_closed_gate_is_the_identity(kind):
    build, shape = LAYERS[kind]
    x = torch.randn(shape)
    assert torch.equal(build(shape[1], gate_bias=-200.0)(x), x)


def test_resize_modes_carry_the_input():
    x = torch.randn(2, 4)
    assert torch.equal(Highway(6, -200.0, in_width=4, resize="pad")(x), torch.cat([x, torch.zeros(2, 2)], 1))
    assert torch.equal(Highway(2, -200.0, in_width=4, resize="subsample")(x), x[:, ::2])
    plain = Highway(6, -200.0, in_width=4, resize="plain")
    assert torch.equal(plain(x), plain.plain(x).relu())
    images = torch.randn(2, 4, 7, 7)
    carried = HighwayConv2d(6, gate_bias=-200.0, stride=2, in_channels=4, resize="pad")(images)
    assert torch.equal(carried, torch.cat([images[:, :, ::2, ::2], torch.zeros(2, 2, 4, 4)], 1))
    assert HighwayConv2d(6, stride=2, in_channels=4, resize="plain")(images).shape == (2, 6, 4, 4)


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: Highway(6)(torch.randn(2, 4)),
        lambda: HighwayConv2d(6)(torch.randn(2, 4, 3, 3)),
        lambda: Highway(6, in_width=4),
        lambda: Highway(2, in_width=4, resize="pad"),
        lambda: Highway(6, in_width=4, resize="stretch"),
    ],
)
def test_width_mismatch_names_the_choices(invalid_call):
    with pytest.raises(ValueError, match=r"'plain'.*'pad'.*'subsample'"):
        invalid_call()


def test_gate_bias_survives_initializers_and_weight_decay():
    layer = Highway(4, gate_bias=-3.0)
    for parameter in layer.parameters():  # Where a generic initializer, or endless decay, leaves them.
        nn.init.zeros_(parameter)
    torch.testing.assert_close(layer(torch.ones(1, 4)), torch.sigmoid(torch.full((1, 4), 3.0)))


@pytest.mark.parametrize(
    ("name", "thousands", "tolerance"),
    [
        ("lenet-300-100", 266, 1),
        ("conv-2", 4300, 50),
        ("conv-4", 2400, 50),
        ("conv-6", 2260, 50),
        ("resnet-20", 274, 2),
        ("vgg-19", 20_000, 50),
        ("highway-conv-16", 39, 1),
        ("highway-conv-32", 151, 1),
        ("highway-cifar-11", 236, 0.5),
        ("highway-cifar-19", 2300, 50),
        ("highway-cifar-32", 1250, 5),
    ],
)
def test_zoo_models_have_the_published_sizes(name, thousands, tolerance):
    architecture = get_architecture(name)
    model = architecture.build()
    assert sum(p.numel() for p in model.parameters()) / 1000 == pytest.approx(thousands, abs=tolerance)
    assert model(torch.randn(2, *architecture.preprocessing["shape"])).shape == (2, 10)


def test_plain_and_highway_layers_have_equal_parameter_counts():
    def count_parameters(name):
        return sum(p.numel() for p in get_architecture(name).build().parameters())

    assert count_parameters("highway-21") - count_parameters("highway-20") == pytest.approx(
        count_parameters("plain-21") - count_parameters("plain-20"), rel=0.01
    )
