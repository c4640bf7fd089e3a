import pytest
import torch
from timm.scheduler import CosineLRScheduler

from mpcache.config.training import OptimisationConfig
from mpcache.training.optimiser import Optimiser
from mpcache.training.schedule import Schedule


def by_formula(name, weights, gradient, velocity, decay):
    if weights.ndim > 1:
        gradient = gradient + decay * weights
        if name == "lars" and weights.any():
            gradient = gradient * 0.001 * weights.norm() / gradient.norm()
    return 0.9 * velocity + gradient


@pytest.mark.parametrize("name", ["sgd", "lars"])
@pytest.mark.parametrize("scales_loss", [False, True])
def test_momentum_steps_follow_their_formulas(name, scales_loss):
    torch.manual_seed(0)
    wanted = {"matrix": torch.randn(3, 4), "zeros": torch.zeros(2, 2), "vector": torch.randn(3)}
    found = {key: values.clone().requires_grad_() for key, values in wanted.items()}
    optimiser = Optimiser(found, OptimisationConfig(optimiser=name), 0.02, scales_loss)
    optimiser.head_lr.fill_(0.5)
    velocities = dict.fromkeys(wanted, 0)
    for step in range(4):
        overflows = scales_loss and step == 1
        for key, weights in wanted.items():
            gradient = torch.randn_like(weights)
            found[key].grad = gradient * (torch.inf if overflows else optimiser.loss_scale or 1)
            if not overflows:
                velocities[key] = by_formula(name, weights, gradient, velocities[key], 0.02)
                weights -= 0.5 * velocities[key]
        optimiser.update()
    torch.testing.assert_close(found, wanted)


def test_the_schedule_by_epochs_is_timms():
    ours = Schedule.of(
        OptimisationConfig(epochs=30, schedule="epoch", warmup=0.1667, cooldown=0.3333), 100, 4
    )
    optimiser = torch.optim.SGD([torch.zeros(1)], 1e-4)
    schedule = CosineLRScheduler(optimiser, 30, lr_min=1e-8, warmup_t=5, warmup_lr_init=1e-7)
    assert ours.all_epochs == 40
    for epoch in range(40):
        schedule.step(epoch)
        assert ours.lr_at(1e-4, epoch, 2, 3) == pytest.approx(optimiser.param_groups[0]["lr"])
