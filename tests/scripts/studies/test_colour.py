import json
import math

import colour
import colour_transforms as transforms
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from colour_network import Networks, in_patch_order
from scipy import stats
from scipy.integrate import solve_ivp

COLOURS = torch.rand(2, 2, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def decay(stiffness, damping, time, position=1.0, speed=0.0):
    """An underdamped oscillator's position, in closed form."""
    frequency = math.sqrt(stiffness - damping**2 / 4)
    sine = (speed + damping / 2 * position) / frequency
    return math.exp(-damping * time / 2) * (position * math.cos(frequency * time) + sine * math.sin(frequency * time))


def solved(slope, start, time):
    return torch.from_numpy(solve_ivp(slope, (0, time), start, method="DOP853", rtol=1e-10, atol=1e-12).y[:, -1])


@pytest.mark.parametrize("time", [0.1, 1, 7])
def test_linear_oscillators_match_their_closed_forms(time):
    torch.testing.assert_close(transforms.damped(COLOURS, 2, 0.5, time), decay(2, 0.5, time) * COLOURS)

    steady = 0.3 / complex(1.5 - 2**2, 0.2 * 2)  # A / (K − Ω² + icΩ)
    transient = decay(1.5, 0.2, time, COLOURS - steady.real, 2 * steady.imag)
    expected = transient + (steady * np.exp(2j * time)).real
    torch.testing.assert_close(transforms.forced(COLOURS, 1.5, 0.2, 0.3, 2, time), expected)

    grey = COLOURS.mean(-1, keepdim=True)  # one normal mode, which the coupling does not stretch
    expected = decay(1, 0.5, time) * grey + decay(1 + 3 * 2, 0.5, time) * (COLOURS - grey)
    torch.testing.assert_close(transforms.coupled(COLOURS, 2, 0.5, time), expected)


@pytest.mark.parametrize("time", transforms.TIMES)
def test_integrated_systems_match_scipy(time, monkeypatch):
    monkeypatch.setattr(transforms, "PIXELS_AT_ONCE", 3)
    matrix = transforms.random_matrix(-1, 1, 5).numpy()

    def lorenz(_, s):
        return [10 * (s[1] - s[0]), 28 * s[0] - s[1] - s[0] * s[2], s[0] * s[1] - 8 * s[2] / 3]

    def van_der_pol(_, s):
        return [*s[3:], *(1.5 * (1 - s[:3] ** 2) * s[3:] - s[:3])]

    for ours, slope, at_rest, tolerance in (
        (transforms.flow(COLOURS, 5, time), lambda _, s: matrix @ s, [], 1e-8),
        (transforms.van_der_pol(COLOURS, 1.5, time), van_der_pol, [0, 0, 0], 1e-8),
        (transforms.lorenz(COLOURS, time), lorenz, [], 1e-3),  # of values up to 30
    ):
        expected = torch.stack([solved(slope, [*pixel, *at_rest], time)[:3] for pixel in COLOURS.view(-1, 3).tolist()])
        torch.testing.assert_close(ours, expected.view_as(COLOURS), atol=tolerance, rtol=0)


def test_a_filter_s_rows_give_the_new_channels():
    red, green, blue = COLOURS.unbind(-1)
    luma = red + 2 * green + blue
    for name, channels in {
        "Sobel-X": (blue - red, 2 * (blue - red), blue - red),
        "Sobel-Y": (-luma, 0 * luma, luma),
        "Gaussian blur": (luma / 16, luma / 8, luma / 16),
    }.items():
        torch.testing.assert_close(transforms.TRANSFORMS[name].apply(COLOURS), torch.stack(channels, dim=-1))


def test_random_matrices_keep_to_their_range_and_differ_by_seed():
    for low, high in transforms.RANGES:
        apply = transforms.TRANSFORMS[f"random [{low}, {high}]"].apply
        matrices = torch.stack([apply(torch.eye(3, dtype=torch.float64), seed) for seed in range(10)])
        assert low <= matrices.min() < low + 0.1 * (high - low) < high - 0.1 * (high - low) < matrices.max() <= high
        assert len(matrices.unique()) == 90


def test_clipping_blacks_out_a_negative_matrix_and_standardising_undoes_a_scale():
    negative = transforms.TRANSFORMS["random [-1, 0]"].apply(COLOURS, 0)
    assert [bool(inputs(negative, 1).any()) for inputs in colour.INPUTS.values()] == [False, False, True]
    training = COLOURS[0]
    expected = (COLOURS - training.mean(0)) / training.std(0)
    torch.testing.assert_close(colour.standardised(0.01 * COLOURS + 3, 1), expected)
    assert not colour.standardised(0 * COLOURS, 1).any()


@pytest.mark.parametrize("size", [8, 16, 32])
def test_the_networks_are_plain_cnns(size):
    networks, images = Networks([3, 4]).double(), torch.randn(2, 5, size, size, 3, dtype=torch.float64)
    logits = networks(torch.stack([in_patch_order(own) for own in images]))
    for index, own in enumerate(images):
        maps = own.permute(0, 3, 1, 2)
        for layer, (weight, bias) in enumerate(zip(networks.weights, networks.biases, strict=True)):
            maps = F.adaptive_avg_pool2d(maps, 2) if layer == 2 else maps
            maps = F.conv2d(maps, weight[index].unflatten(0, (2, 2, -1)).permute(3, 2, 0, 1), bias[index, 0], stride=2)
            maps = maps.relu() if layer < 2 else maps
        torch.testing.assert_close(logits[index], maps.flatten(1))
    assert sum(weight.numel() for weight in networks.parameters()) == 2 * 1590


def test_a_network_learns_the_same_alone_as_in_company():
    images, labels = torch.randn(2, 12, 64, 3, dtype=torch.float64), torch.arange(10)
    both, alone = Networks([3, 4]).double(), Networks([4]).double()
    both.fit(images, labels, epochs=2, batch=4, rate=0.01)
    images[:, 10:] = math.nan  # beyond the labels lie the held-out images
    alone.fit(images[1:], labels, epochs=2, batch=4, rate=0.01)
    torch.testing.assert_close([weight[1:] for weight in both.parameters()], list(alone.parameters()))


def test_verdicts_tell_a_gain_from_noise():
    base, noise = np.array([30.0, 35, 40, 45, 50]), np.array([-1, 1, 0, 0.5, -0.5])
    marginal = base + noise + 1.1
    assert stats.ttest_rel(marginal, base).pvalue < colour.FALSE_DISCOVERIES  # alone, but not as one of many
    scores = {"no change": base, "same": base, "noise": base + noise, "marginal": marginal}
    scores |= {"gain": base + noise + 4, "loss": base - 20}
    assert colour.verdicts(scores) == dict.fromkeys(scores, 0) | {"gain": 1, "loss": -1}


@pytest.fixture
def arrays():
    """Two classes, red and green, sorted by class."""
    labels = np.repeat([0, 1], 20)
    images = np.random.default_rng(0).integers(0, 100, (40, 16, 16, 3), dtype=np.uint8)
    images[np.arange(40), :, :, labels] += 150
    return {"x_train": images, "y_train": labels, "x_test": images[::4], "y_test": labels[::4]}


def run_command(folder, arrays, monkeypatch, *options):
    np.savez(folder / "images.npz", **arrays)
    files = [str(folder / "images.npz"), "--json", str(folder / "out.json")]
    monkeypatch.setattr("sys.argv", ["colour.py", *files, *options])
    colour.main()


def test_the_command_tunes_learns_and_resumes(tmp_path, arrays, trials_run, monkeypatch, capsys):
    options = ["--size=8", "--epochs=5", "--batch=10", "--seeds=2", "--rates", "1e-9", "3e-2"]
    options += ["--transforms", "random [-1, 0]"]
    run_command(tmp_path, arrays, monkeypatch, *options)
    printed, saved = capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())["runs"]
    assert "| no change | 54.1 | 100.0 ± 0.0 | 100.0 ± 0.0 | 100.0 ± 0.0 |" in printed
    assert "| random [-1, 0] | 10.0 | 50.0 ± 0.0 ↓ | 50.0 ± 0.0 ↓ | 100.0 ± 0.0 |" in printed
    assert printed == colour.results_table(saved) + "\n"
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    run_command(tmp_path, arrays, monkeypatch, *options)
    assert (len(trials_run), capsys.readouterr().out) == (3 * (2 + 2), printed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x_test": np.zeros((10, 16, 16, 3))}, "must hold uint8 images"),
        ({"y_test": np.full(10, 10)}, "one label from 0 to 9"),
    ],
)
def test_a_file_in_another_layout_is_refused(tmp_path, arrays, monkeypatch, change, message):
    with pytest.raises(SystemExit, match=message):
        run_command(tmp_path, {name: own for name, own in (arrays | change).items() if own is not None}, monkeypatch)
