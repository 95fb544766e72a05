"""Reads a local dataset in LeRobot's format."""

from foretell.media.lerobot.dataset import LeRobotDataset

__all__ = ["LeRobotDataset"]
