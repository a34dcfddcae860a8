import argparse

SUMMARY = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    return None


def main(arguments: argparse.Namespace) -> int:
    raise NotImplementedError
