"""Each basis in its textbook form, which gives one term by its index."""

import math

import torch

SPAN, MORLET_FREQUENCY = 3.0, 5.0


def polynomial_reference(z, k, settings):
    return torch.nn.functional.softsign(z) ** (k + 1)


def fourier_reference(z, k, settings):
    angle = (k // 2 + 1) * z
    return angle.cos() if k % 2 else angle.sin()


def gaussian_reference(z, k, settings):
    centre = settings.gaussian_mean + (k - (settings.size - 1) / 2) * math.sqrt(settings.gaussian_variance)
    return torch.exp(-((z - centre) ** 2) / (2 * settings.gaussian_variance))


def haar_reference(t):
    return ((t >= -1) & (t < 0)).to(t.dtype) - ((t >= 0) & (t < 1)).to(t.dtype)


def mexican_hat_reference(t):
    return (1 - t**2) * torch.exp(-(t**2) / 2)


def morlet_reference(t):
    return torch.cos(MORLET_FREQUENCY * t) * torch.exp(-(t**2) / 2)


def hat_reference(distance):
    return torch.where(distance < 1, 1 - distance, 0)


def catmull_rom_reference(d):
    outer = torch.where(d < 2, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2, 0)
    return torch.where(d < 1, 1.5 * d**3 - 2.5 * d**2 + 1, outer)


def cubic_b_reference(d):
    return torch.where(d < 1, 2 / 3 - d**2 + d**3 / 2, torch.where(d < 2, (2 - d) ** 3 / 6, 0))


def wavelet(mother, reach):
    def term(z, k, settings):
        level = math.floor(math.log2(k + 1))
        within_cell = 2**level * (z + SPAN) / (2 * SPAN) - (k + 1 - 2**level)
        return mother(reach * (2 * within_cell - 1))

    return term


def spline(bump):
    def term(z, k, settings):
        spacing = 2 * SPAN / (settings.size + 1)
        return bump((z - (-SPAN + (k + 1) * spacing)).abs() / spacing)

    return term


TERMS = {
    "polynomial": polynomial_reference,
    "fourier": fourier_reference,
    "gaussian": gaussian_reference,
    "haar": wavelet(haar_reference, reach=1.0),
    "mexican_hat": wavelet(mexican_hat_reference, reach=3.0),
    "morlet": wavelet(morlet_reference, reach=3.0),
    "linear_spline": spline(hat_reference),
    "cubic_spline": spline(catmull_rom_reference),
    "b_spline": spline(cubic_b_reference),
}
