"""What an exporter is given and plans to write, and the containers, which take any tensors."""
