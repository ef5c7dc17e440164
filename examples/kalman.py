"""A Kalman filter, parallel over time, for x = F @ x + noise(Q) and y = H @ x + noise(R).

An element describes a span of steps. Given the state x before it, the state after it has mean A @ x + b and
covariance C, and the span's measurements have the log-likelihood eta @ x - x @ J @ x / 2, up to a constant.
"""

import torch

import tracekern as tk


def join(early, late):
    (A0, b0, C0, eta0, J0), (A1, b1, C1, eta1, J1) = early, late
    M = torch.linalg.inv(torch.eye(len(A0), device=A0.device) + C0 @ J1)
    forward, backward = A1 @ M, (M @ A0).T
    return (
        forward @ A0,
        forward @ (b0 + C0 @ eta1) + b1,
        forward @ C0 @ A1.T + C1,
        backward @ (eta1 - J1 @ b0) + eta0,
        backward @ J1 @ A0 + J0,
    )


def kalman(ys, F, Q, H, R, mean, covariance):
    """The state's mean and covariance after each of ys[time, measurement]."""
    weights = torch.linalg.solve(H @ Q @ H.T + R, H)
    gain, evidence = Q @ weights.T, F.T @ weights.T
    steps = F - gain @ H @ F, ys @ gain.T, Q - gain @ H @ Q, ys @ evidence.T, evidence @ H @ F
    prior = 0, mean, covariance, 0, 0
    _, means, covariances, _, _ = tk.associative_scan(join, steps, dim=0, init=prior, element_ndim=(2, 1, 2, 1, 2))
    return means, covariances


torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    # A position and a velocity in the plane, of which only the position is measured.
    F, H = torch.eye(4) + 0.1 * torch.ones(2).diag(2), torch.eye(2, 4)
    Q, R = 0.01 * torch.eye(4), 0.25 * torch.eye(2)
    ys, m, P = 0.1 * torch.randn(24, 2).cumsum(0), torch.zeros(4), torch.eye(4)
arguments = ys, F, Q, H, R, m, P

means, covariances = tk.jit(kalman)(*arguments)
for t, y in enumerate(ys):
    m, P = F @ m, F @ P @ F.T + Q
    K = P @ H.T @ torch.linalg.inv(H @ P @ H.T + R)
    m, P = m + K @ (y - H @ m), P - K @ H @ P
    torch.testing.assert_close((means[t], covariances[t]), (m, P))

print("The last state:", means[-1].tolist())
print(tk.testing.check(kalman, *arguments))
