"""The losses of `torch.nn.functional` that the manual translates, in NumPy from their formulas."""

import numpy as np
from scipy import special

log_softmax = special.log_softmax


def mse_loss(f, t):
    return np.square(f - t).mean()


def l1_loss(f, t):
    return np.abs(f - t).mean()


def huber_loss(f, t, delta):
    return special.huber(delta, f - t).mean()


def smooth_l1_loss(f, t, beta):
    error = np.abs(f - t)
    return np.where(error < beta, error**2 / (2 * beta), error - beta / 2).mean()


def gaussian_nll_loss(f, t, var, full):
    return (np.log(var) + (f - t) ** 2 / var + full * np.log(2 * np.pi)).mean() / 2


def poisson_nll_loss(f, t):
    return (np.exp(f) - t * f).mean()


def binary_cross_entropy(p, t):
    return -(t * np.log(p) + (1 - t) * np.log1p(-p)).mean()


def binary_cross_entropy_with_logits(f, t, pos_weight=1):
    return -(pos_weight * t * special.log_expit(f) + (1 - t) * special.log_expit(-f)).mean()


def multilabel_soft_margin_loss(f, t):
    return binary_cross_entropy_with_logits(f, t)


def soft_margin_loss(f, signs):
    return np.log1p(np.exp(-signs * f)).mean()


def nll_loss(log_probs, y):
    return -log_probs[np.arange(len(y)), y].mean()


def cross_entropy(z, target, weight=None, label_smoothing=0.0):
    classes = z.shape[1]
    p = np.eye(classes)[target] if target.ndim == 1 else target
    each = -(((1 - label_smoothing) * p + label_smoothing / classes) * log_softmax(z, 1)).sum(1)
    return np.average(each, weights=None if weight is None else weight[target])


def linear_cross_entropy(x, matrix, y):
    return cross_entropy(x @ matrix.T, y)


def kl_div(log_probs, p, reduction):
    return (p * (np.log(p) - log_probs)).sum() / (len(p) if reduction == "batchmean" else p.size)
