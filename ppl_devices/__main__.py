"""`python -m ppl_devices`: what is installed, and what the compiled path lacks."""

import argparse

from ppl_devices.diagnose.environment import describe_environment

if __name__ == "__main__":
    argparse.ArgumentParser(
        prog="python -m ppl_devices",
        description="Print the devices, versions and compiler found, and what is missing. "
        "The status is 1 if torch cannot be loaded.",
    ).parse_args()
    text, is_usable = describe_environment()
    print(text)
    raise SystemExit(0 if is_usable else 1)
