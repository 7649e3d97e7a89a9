"""The trainer, its losses, distillation and distributed training."""
