"""Adds each missing secret to the .env file beside it. It needs only Python itself."""

import re
from pathlib import Path
from secrets import token_hex

SECRETS = (
    "API_TOKEN",
    "METRICS_TOKEN",
    "FLOWER_PASSWORD",
    "GRAFANA_PASSWORD",
    "REDIS_PASSWORD",
    "POSTGRES_PASSWORD",
    "GARAGE_RPC_SECRET",
    "GARAGE_ADMIN_TOKEN",
    "S3_SECRET",
)


def main() -> None:
    path = Path(__file__).with_name(".env")
    values = {name: token_hex(32) for name in SECRETS} | {"S3_KEY_ID": f"GK{token_hex(12)}"}
    path.touch(mode=0o600)
    content = path.read_text(encoding="utf-8-sig")
    # The volumes may depend on the existing secrets, so those never change.
    existing_names = re.findall(r"^\s*(?:export\s+)?(\w+)\s*[=:]", content, re.MULTILINE)
    missing_names = [name for name in values if name not in existing_names]
    with path.open("a") as file:
        if content and not content.endswith("\n"):
            file.write("\n")
        file.writelines(f"{name}={values[name]}\n" for name in missing_names)
    print(f"Added {len(missing_names)} of {len(values)} secrets to {path}")


if __name__ == "__main__":
    main()
