import lightning
import pytest
import stable_baselines3
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wholestep as ws


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, index):
        x, y = batch
        logits = self.network(x)
        loss = F.cross_entropy(logits, y)
        self.accuracy(logits, y)
        self.log("loss", loss, on_epoch=True)
        self.log("accuracy", self.accuracy, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def test_lightning(compare):
    def job(at_model, at_step):
        module = Classifier()
        module.network = at_model(module.network)
        module.training_step = at_step(module.training_step)
        data = TensorDataset(torch.randn(128, 32), torch.randint(3, (128,)))
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False
        )
        trainer.fit(module, DataLoader(data, batch_size=32, shuffle=True))
        assert len(trainer.callback_metrics) == 6
        return trainer.callback_metrics, module.state_dict()

    compare(job)


def test_a_lightning_step_that_logs_settles_as_one_graph():
    module, captures = Classifier(), []
    step = module.training_step = ws.compile(module.training_step)
    module.on_train_epoch_end = lambda: captures.append(ws.explain(step).captures)
    data = TensorDataset(torch.randn(192, 32), torch.randint(3, (192,)))
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=4, logger=False, enable_checkpointing=False
    )
    with pytest.warns(ws.errors.WholestepWarning, match="for its next call"):  # It makes meters.
        trainer.fit(module, DataLoader(data, batch_size=32))
    assert captures[1] == captures[-1] and not ws.explain(step).splits


def test_ppo(compare):
    def job(at_model, at_step):
        agent = stable_baselines3.PPO(
            "MlpPolicy", "CartPole-v1", n_steps=32, batch_size=16, n_epochs=2, seed=0, device="cpu"
        )
        agent.policy.mlp_extractor = at_model(agent.policy.mlp_extractor)
        agent.train = at_step(agent.train)
        agent.learn(64)
        return agent.policy.state_dict(), dict(agent.logger.name_to_value)

    compare(job, share=0.8)


def test_dqn(compare):
    def job(at_model, at_step):
        agent = stable_baselines3.DQN(
            "MlpPolicy", "CartPole-v1", learning_starts=32, buffer_size=100, seed=0, device="cpu"
        )
        agent.q_net = at_model(agent.q_net)
        agent.train = at_step(agent.train)
        agent.learn(64)
        return agent.policy.state_dict(), dict(agent.logger.name_to_value)

    compare(job, share=0.8)
