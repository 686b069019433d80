"""Fine-tuning language models from human preferences (Ziegler et al. 2019), with every detail written out."""
