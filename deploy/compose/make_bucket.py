"""Creates a Garage node's layout, key and bucket. Completed steps are skipped."""

import os
import sys
from typing import Any

import urllib3

STARTUP_RETRY = urllib3.Retry(connect=60, read=0, backoff_factor=0.1, backoff_max=1)


def call_admin_api(endpoint: str, **request: object) -> Any:
    response = urllib3.request(
        "POST" if request else "GET",
        f"{os.environ['GARAGE_ADMIN_URL']}/v2/{endpoint}",
        json=request or None,
        headers={"Authorization": f"Bearer {os.environ['GARAGE_ADMIN_TOKEN']}"},
        retries=STARTUP_RETRY,
        timeout=60,
    )
    if response.status != 200:
        sys.exit(f"Garage refused {endpoint}: {response.data.decode()}")
    return response.json()


def main() -> None:
    name, key = os.environ["GRADCHORD_S3_BUCKET"], os.environ["GRADCHORD_S3_ACCESS_KEY_ID"]
    if not (layout := call_admin_api("GetClusterLayout"))["roles"]:
        node = call_admin_api("GetClusterStatus")["nodes"][0]["id"]
        # Capacity is a weight among nodes, not a limit.
        call_admin_api(
            "UpdateClusterLayout", roles=[{"id": node, "zone": "home", "capacity": 1 << 40, "tags": []}]
        )
        call_admin_api("ApplyClusterLayout", version=layout["version"] + 1)
    if key not in [existing_key["id"] for existing_key in call_admin_api("ListKeys")]:
        call_admin_api(
            "ImportKey", accessKeyId=key, secretAccessKey=os.environ["GRADCHORD_S3_SECRET_ACCESS_KEY"]
        )
    buckets = [bucket for bucket in call_admin_api("ListBuckets") if name in bucket["globalAliases"]]
    bucket = buckets[0] if buckets else call_admin_api("CreateBucket", globalAlias=name)
    call_admin_api(
        "AllowBucketKey", bucketId=bucket["id"], accessKeyId=key, permissions={"read": True, "write": True}
    )


if __name__ == "__main__":
    main()
