"""Move this environment to the oldest dependencies that setup.cfg allows."""

import configparser
import subprocess
import sys
from pathlib import Path

config = configparser.ConfigParser()
config.read(Path(__file__).parent.parent / "setup.cfg")
wanted = config["options"]["install_requires"] + config["options.extras_require"]["test"]
pins = wanted.replace(">=", "==").split()
sys.exit(subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *pins]))
