"""dpx_dp as you would use it in a notebook: one process, no main guard, and the trained model right here."""

# %%
import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

import lightning_dpx
from lightning_dpx.demo import Digits, DigitsNet

pl.seed_everything(0)
model, data = DigitsNet(), Digits()

# %% Will three devices give the one-device run?
print(lightning_dpx.verify(model, data, devices=3, strategy="dpx_dp"))

# %% Train. On a machine with GPUs, pass accelerator="cuda".
trainer = pl.Trainer(
    strategy="dpx_dp", accelerator="cpu", devices=3, max_epochs=3, logger=False, enable_checkpointing=False
)
trainer.fit(model, data)

# %% Predictions come in order, batched as the loader batches them.
images, labels = data.test[:]
predictions = torch.cat(trainer.predict(model, DataLoader(images, batch_size=100)))
print(f"\nresult: {(predictions.argmax(1) == labels).float().mean():.4f} accuracy")
