"""Networks of the kinds that break pruning tools. Each `Case` lists in `cut` the layers that must be prunable."""

from collections import namedtuple
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import DeformConv2d, FrozenBatchNorm2d

from tests.networks import Net, conv, head, unit


@dataclass
class Case:
    model: nn.Module
    cut: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...] = ((3, 8, 8),)
    # The layers that `prune` can cut but `shrink` must not, because a statistic is computed across their channels.
    mixed: tuple[str, ...] = ()

    def inputs(self, batch, seed=0):
        generator = torch.Generator().manual_seed(seed)
        return tuple(torch.randn(batch, *shape, generator=generator) for shape in self.shapes)


def between(middle, inputs, outputs, cut=("a",), mixed=(), **modules):
    """A case that runs `middle`, from `inputs` to `outputs` channels, between the convolutions `a` and `b`."""
    model = Net(lambda s, x: s.head(s.b(middle(s, s.a(x).relu()))), a=conv(3, inputs), **modules)
    model.b, model.head = conv(outputs, 12), head(12)
    return Case(model, (*cut, "b"), mixed=mixed)


def chunk_then_concatenate():
    def middle(s, y):
        first, second = y.chunk(2, 1)
        return torch.cat([first, second, second + s.d(s.c(second).relu())], 1)

    return between(middle, 32, 48, ("a", "c", "d"), c=conv(16, 16), d=conv(16, 16))


def split_by_own_shape():
    return between(
        lambda s, y: s.c(y.split(y.shape[1] // 2, 1)[0]) * y.split(y.shape[1] // 2, 1)[1], 24, 12, c=conv(12, 12)
    )


def concatenated_with_itself():
    return between(lambda s, y: torch.cat([y, y], 1), 12, 24)


def concatenated_with_the_input():
    return Case(
        Net(
            lambda s, x: s.b(s.n(torch.cat([x, s.a(x)], 1)).relu()), a=conv(3, 12), n=nn.BatchNorm2d(15), b=conv(15, 2)
        ),
        ("a",),
    )


def concatenation_added_to_a_layer():
    return between(
        lambda s, y: torch.cat([s.c(y), s.d(y)], 1) + y, 24, 24, ("a", "c", "d"), c=conv(24, 6), d=conv(24, 18)
    )


def flatten():
    return Case(nn.Sequential(nn.Conv1d(2, 12, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12 * 18, 4)), ("0",), ((2, 20),))


def flatten_channels_last():
    return Case(
        Net(lambda s, x: s.b(s.a(x).permute(0, 2, 3, 1).reshape(x.shape[0], -1)), a=conv(3, 12), b=nn.Linear(768, 4)),
        ("a",),
    )


def u_net_skip():
    def forward(s, x):
        skip = s.a(x).relu()
        return s.out(torch.cat([s.up(s.down(skip).relu()).relu(), skip], 1))

    up = nn.ConvTranspose2d(24, 18, 3, 2, 1, output_padding=1)
    return Case(Net(forward, a=conv(3, 12), down=conv(12, 24, stride=2), up=up, out=conv(30, 2)), ("a", "down", "up"))


def grouped_transposed():
    return between(lambda s, y: s.c(y), 24, 48, ("a", "c"), c=nn.ConvTranspose2d(24, 48, 2, 2, groups=4))


def grouped():
    return between(lambda s, y: s.c(y), 24, 48, ("a", "c"), c=conv(24, 48, groups=4))


def depthwise_multiplier():
    return between(lambda s, y: s.c(y), 12, 36, ("a", "c"), c=conv(12, 36, groups=12, bias=False))


def depthwise_transposed():
    return between(lambda s, y: s.c(y), 12, 24, ("a", "c"), c=nn.ConvTranspose2d(12, 24, 2, 2, groups=12, bias=False))


def one_channel_gate():
    return between(lambda s, y: y * s.c(y).sigmoid(), 12, 12, c=conv(12, 1))


def spatial_attention():
    def middle(s, y):
        return y * s.c(torch.cat([y.mean(1, keepdim=True), y.amax(1, keepdim=True)], 1)).sigmoid()

    return between(middle, 12, 12, mixed=("a",), c=conv(2, 1))


def squeeze_and_excite():
    def middle(s, y):
        batch, channels = y.shape[:2]
        return y * s.d(s.c(y.mean((2, 3))).relu()).sigmoid().view(batch, channels, 1, 1).expand_as(y)

    return between(middle, 24, 24, ("a", "c", "d"), c=nn.Linear(24, 12), d=nn.Linear(12, 24))


def pixel_shuffle():
    return between(lambda s, y: F.pixel_shuffle(y, 2), 48, 12)


def pixel_unshuffle_and_resize():
    return between(lambda s, y: F.interpolate(F.pixel_unshuffle(y, 2), scale_factor=2, mode="bilinear"), 12, 48)


def convnext_block():
    def middle(s, y):
        z = s.d(F.gelu(s.c(s.norm(s.dw(y).permute(0, 2, 3, 1)))))
        return y + (s.scale * z).permute(0, 3, 1, 2)

    modules = {"dw": conv(12, 12, groups=12), "norm": nn.LayerNorm(12), "c": nn.Linear(12, 48), "d": nn.Linear(48, 12)}
    return between(middle, 12, 12, ("a", "c", "d"), ("a", "d"), scale=nn.Parameter(torch.randn(12)), **modules)


def frozen_norm_written_out():
    def middle(s, y):
        return y * (s.scale * (s.variance + 1e-5).rsqrt()).reshape(1, -1, 1, 1) * s.gain[:, None, None]

    tensors = {"scale": nn.Buffer(torch.randn(12)), "variance": nn.Buffer(torch.rand(12) + 1)}
    return between(middle, 12, 12, gain=nn.Parameter(torch.randn(12)), **tensors)


def prelu():
    return between(lambda s, y: s.one(s.many(y - y.roll(1, 2))), 12, 12, many=nn.PReLU(12), one=nn.PReLU())


def group_norm():
    return between(lambda s, y: s.norm(y), 24, 24, mixed=("a",), norm=nn.GroupNorm(4, 24))


def instance_norm():
    return between(lambda s, y: s.norm(y), 12, 12, norm=nn.InstanceNorm2d(12, affine=True))


def gated_linear_unit():
    return between(lambda s, y: F.glu(y, 1), 24, 12)


def called_twice():
    return between(
        lambda s, y: s.shared(y) * s.shared(s.c(y)), 12, 18, ("a", "c", "shared"), c=conv(12, 12), shared=conv(12, 18)
    )


def tied_weights():
    case = between(lambda s, y: s.d(s.c(y).relu()), 12, 12, ("a", "c", "d"), c=conv(12, 12), d=conv(12, 12))
    case.model.d.weight = case.model.c.weight
    return case


def weight_read_elsewhere():
    return between(lambda s, y: s.c(y) * s.c.weight.norm(), 12, 12, (), c=conv(12, 12))


def frozen():
    case = between(lambda s, y: y, 12, 12)
    case.model.requires_grad_(False)
    return case


def dict_of_outputs():
    def forward(s, x):
        y = s.a(x).relu()
        return {"class": s.head(y), "mask": [s.mask(y)]}

    return Case(Net(forward, a=conv(3, 12), head=head(12), mask=conv(12, 6, 1)), ("a",))


def two_inputs():
    model = Net(
        lambda s, x, v: s.head((s.a(x) + s.b(v)[:, :, None, None]).relu()),
        a=conv(3, 12),
        b=nn.Linear(5, 12),
        head=head(12),
    )
    return Case(model, ("a", "b"), ((3, 8, 8), (5,)))


def conv3d():
    layers = [nn.Conv3d(2, 12, 3, padding=1), nn.BatchNorm3d(12), nn.ReLU(), nn.MaxPool3d(2), nn.Conv3d(12, 2, 1)]
    return Case(nn.Sequential(*layers), ("0",), ((2, 4, 4, 4),))


def attention_written_out():
    def forward(s, x):
        y = s.embed(x)
        q, k, v = s.qkv(y).reshape(y.shape[0], 6, 3, 4, 4).permute(2, 0, 3, 1, 4)
        y = y + s.out(((q @ k.mT / 2).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return s.head((y + s.down(s.up(y).relu())).mean(1))

    sizes = {"embed": (5, 16), "qkv": (16, 48), "out": (16, 16), "up": (16, 36), "down": (36, 16), "head": (16, 4)}
    return Case(Net(forward, **{name: nn.Linear(*size) for name, size in sizes.items()}), ("up",), ((6, 5),))


def transformer_layer():
    layer = nn.TransformerEncoderLayer(16, 4, 48, batch_first=True)
    return Case(nn.Sequential(nn.Linear(5, 16), layer, nn.Linear(16, 4)), ("1.linear1",), ((6, 5),))


def channel_shuffle():
    return between(lambda s, y: y.view(y.shape[0], 2, -1, 8, 8).transpose(1, 2).reshape(y.shape), 12, 12)


def literal_in_split():
    return between(lambda s, y: torch.cat(y.split([4, 8], 1)[::-1], 1), 12, 12, ())


def padded_shortcut():
    return between(lambda s, y: s.c(y) + F.pad(y, (0, 0, 0, 0, 6, 6)), 12, 24, (), c=conv(12, 24))


def recurrent_head():
    def forward(s, x):
        return s.head(s.lstm(s.b(s.a(x).relu()).transpose(1, 2))[0][:, -1])

    modules = {"a": nn.Conv1d(2, 12, 3), "b": nn.Conv1d(12, 8, 3), "lstm": nn.LSTM(8, 6, batch_first=True)}
    return Case(Net(forward, head=nn.Linear(6, 4), **modules), ("a", "b", "lstm"), ((2, 12),), ("lstm",))


def weight_normalised():
    return between(
        lambda s, y: s.c(y), 12, 12, ("a", "c"), ("a", "c"), c=nn.utils.parametrizations.weight_norm(conv(12, 12))
    )


def norm_over_tokens():
    def forward(s, x):
        y = s.a(x)
        return s.b(s.norm(y.flatten(0, 1)).reshape_as(y).relu())

    return Case(Net(forward, a=nn.Linear(5, 12), norm=nn.BatchNorm1d(12), b=nn.Linear(12, 4)), ("a",), ((6, 5),))


def learnt_token():
    def forward(s, x):
        token = s.query(s.token.expand(x.shape[0], -1, -1))
        return s.b(torch.cat([token, s.a(x)], 1).relu())

    layers = {"query": nn.Linear(3, 12), "a": nn.Linear(5, 12), "b": nn.Linear(12, 4)}
    return Case(Net(forward, token=nn.Parameter(torch.randn(1, 1, 3)), **layers), ("a", "query"), ((6, 5),))


def norms_without_tensors():
    def middle(s, y):
        return s.layer(s.c(s.instance(y)).movedim(1, -1)).movedim(-1, 1)

    norms = {"instance": nn.InstanceNorm2d(12), "layer": nn.LayerNorm(12, elementwise_affine=False)}
    return between(middle, 12, 12, ("a", "c"), ("c",), c=conv(12, 12), **norms)


def named_outputs():
    Pair = namedtuple("Pair", "scores mask")
    layers = {"a": unit(3, 12), "head": head(12), "mask": conv(12, 1)}
    return Case(Net(lambda s, x: Pair(s.head(y := s.a(x)), s.mask(y)), **layers), ("a.0",))


def pre_activation():
    return Case(nn.Sequential(unit(3, 12), nn.BatchNorm2d(12), nn.ReLU(), conv(12, 4, 1)), ("0.0",))


def shuffled_branches():
    def middle(s, y):
        kept, other = y.chunk(2, 1)
        return s.shuffle(torch.cat([kept, s.c(other)], 1))

    return between(middle, 16, 16, ("a", "c"), c=conv(8, 8), shuffle=nn.ChannelShuffle(2))


def width_in_an_attribute():
    """`classes` has the same value as `half_width`, and must not change with it."""

    def middle(s, y):
        first, second = y.split((s.half_width, s.half_width), 1)
        return s.c(first) * second * s.classes

    return between(middle, 24, 12, ("a", "c"), c=conv(12, 12), half_width=12, classes=12)


def sliced_in_halves():
    return between(lambda s, y: s.c(y[:, : y.shape[1] // 2]) * y[:, y.shape[1] // 2 :], 24, 12, c=conv(12, 12))


def sliced_at_a_literal():
    return between(lambda s, y: y[:, :4].sum(1, keepdim=True) * s.c(y[:, 4:]), 12, 12, ("c",), c=conv(8, 12))


def picked_steps():
    def forward(s, x):
        y, last = s.a(x), x[:, :, 0].argmax(1)
        gathered = s.b(x).gather(1, last[:, None, None].expand(-1, 1, s.b.out_features))[:, 0]
        return s.head(torch.cat([y[torch.arange(x.shape[0]), last], gathered], 1).relu())

    return Case(Net(forward, a=nn.Linear(3, 12), b=nn.Linear(3, 12), head=nn.Linear(24, 4)), ("a", "b"), ((5, 3),))


def stacked_bidirectional_gru():
    def forward(s, x):
        start = torch.zeros(4, x.shape[0], s.units)
        last = s.gru(s.a(x).transpose(0, 1), start)[1]
        return s.head(torch.cat([last[-2], last[-1]], 1))

    modules = {"a": nn.Linear(3, 8), "gru": nn.GRU(8, 6, 2, bidirectional=True), "head": nn.Linear(12, 4)}
    return Case(Net(forward, units=6, **modules), ("a", "gru"), ((4, 3),), ("gru",))


def encoder_and_decoder_cell():
    def forward(s, x):
        h, c = (state[0] for state in s.encoder(x)[1])
        for step in range(2):
            h, c = s.decoder(x[:, step], (h, c))
        return s.head(h)

    modules = {"encoder": nn.LSTM(3, 8, batch_first=True, bias=False), "decoder": nn.LSTMCell(3, 8)}
    return Case(
        Net(forward, head=nn.Linear(8, 4), **modules), ("encoder", "decoder"), ((4, 3),), ("encoder", "decoder")
    )


def products_with_weights():
    """Each Linear's input is the result of another kind of product, so it is halved only if that product is cut."""

    def forward(s, x):
        y = torch.addmm(s.bias, s.a(x).relu().view(-1, s.a.out_features), s.first).view(x.shape[0], 6, -1).relu()
        y = (s.b(y).relu() @ s.second.T + s.shift).relu()
        y = torch.einsum("bcl,co->bol", s.c(y).relu().mT, s.third).relu()
        return s.head(s.d((s.fourth @ y).mT))

    tensors = {name: nn.Parameter(torch.randn(12, 12) / 3) for name in ("first", "second", "third", "fourth")}
    tensors |= {name: nn.Parameter(torch.randn(12) / 3) for name in ("bias", "shift")}
    layers = {name: nn.Linear(12, 12) for name in "abcd"}
    return Case(Net(forward, head=nn.Linear(12, 4), **tensors, **layers), tuple("abcd"), ((6, 12),))


def nested_graphs():
    def middle(s, y):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = s.c(y)
        return checkpoint(s.d, y, use_reentrant=False)

    return between(middle, 12, 12, ("a", "c.0", "d"), c=unit(12, 12), d=conv(12, 12))


def deformable():
    layers = {"offsets": conv(12, 18), "c": DeformConv2d(12, 12, 3, padding=1)}
    return between(lambda s, y: s.c(y, s.offsets(y)), 12, 12, ("a", "c"), **layers)


def unpooled():
    def middle(s, y):
        pooled, indices = F.max_pool2d(y, 2, return_indices=True)
        return F.max_unpool2d(s.c(pooled), indices, 2)

    return between(middle, 12, 12, ("a", "c"), c=conv(12, 12))


def state_sized_from_a_tensor():
    def middle(s, y):
        state = y.new_zeros(y.shape)
        for _ in range(2):
            state = s.c(torch.cat([y, state], 1)).tanh()
        return state

    return between(middle, 12, 12, ("a", "c"), c=conv(24, 12))


def standardised_weights():
    def middle(s, y):
        centred = s.c.weight - s.c.weight.mean((1, 2, 3), keepdim=True)
        flat = F.batch_norm(s.d.weight.reshape(1, s.d.out_channels, -1), None, None, training=True)
        return F.conv2d(F.conv2d(y, centred, s.c.bias, padding=1), flat.reshape_as(s.d.weight) / 9, s.d.bias, padding=1)

    return between(middle, 12, 12, ("a", "c", "d"), ("a", "c"), c=conv(12, 12), d=conv(12, 12))


def choice_between_branches():
    def middle(s, y):
        weights = s.d(y.mean((2, 3), keepdim=True)).view(y.shape[0], 2, y.shape[1], 1, 1).softmax(1)
        return (torch.stack([y, s.c(y)], 1) * weights).sum(1)

    return between(middle, 12, 12, ("a", "c", "d"), c=conv(12, 12), d=conv(12, 24, 1))


def frozen_batch_norm():
    case = between(
        lambda s, y: s.norm(s.c(y)), 12, 12, ("a", "c"), c=conv(12, 12, bias=False), norm=FrozenBatchNorm2d(12)
    )
    case.model.norm.running_var.uniform_(0.5, 2)
    return case


CASES = {
    name: build
    for name, build in list(globals().items())
    if callable(build) and getattr(build, "__module__", "") == __name__ and name not in ("Case", "between")
}
