"""What can be learnt of a launch before anything is rented. Nothing here makes or changes anything."""
# mypy takes the folder of recipes for the `sky` package.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import sky
from sky import skypilot_config
from sky.adaptors import aws, kubernetes
from sky.provision.kubernetes import utils as kubernetes_utils
from sky.server import common as server
from sky.utils import registry

from . import Refusal, catalog, causes, launching, plain, pod_config, pods
from .messages import Check, Finding
from .price_messages import POD_CLOUDS, Target

_AWS_PROFILE = "skypilot-v1"  # The instance profile that SkyPilot makes, unless its config names one.
_BUILT_IN_IDENTITIES = (None, "LOCAL_CREDENTIALS", "SERVICE_ACCOUNT", "NO_UPLOAD")


def check(wanted: Check) -> list[Finding]:
    """What was found, in order. The first problem ends the list."""
    target = wanted["target"]
    if not server.is_api_server_local():
        return [Finding(verdict="note", text=f"{target['cloud']} was not asked, since a remote API server reaches it")]
    found: list[Finding] = []
    try:
        resources = catalog.resolve(wanted["choices"], target)
        checker = _pods if target["cloud"] in POD_CLOUDS else _aws if target["cloud"] == "aws" else _credentials
        for finding in checker(wanted, resources):
            found.append(finding)  # One at a time, so that those before a problem are kept.
    except Exception as error:
        refusal = error if isinstance(error, Refusal) else launching.refusal_for(target, [_text(error)])
        found.append(Finding(verdict="problem", text=f"{refusal} {refusal.hint}".strip()))
    return found


def check_login(target: Target) -> list[str]:
    """Notes on what this login may not do. Raises if it has expired.

    A launch would fail too, but then nobody could see that it had left nothing.
    """
    if not server.is_api_server_local():
        return []
    try:
        if target["cloud"] == "aws":  # SkyPilot would answer from a file.
            _aws_account()
        else:
            registry.CLOUD_REGISTRY.from_str(target["cloud"]).get_active_user_identity()
        return _account_notes(target["region"]) if target["cloud"] in POD_CLOUDS else []
    except Exception as error:
        raise launching.refusal_for(target, [_text(error).rpartition("Details: ")[2], _text(error)]) from error


def _credentials(wanted: Check, resources: Any) -> Iterator[Finding]:
    """SkyPilot's own check, which on GCP also covers the permissions and services that it needs."""
    name = wanted["target"]["cloud"]
    works, why_not = resources.cloud.check_credentials(sky.clouds.CloudCapability.COMPUTE)
    if not works:
        raise Refusal("credentials", f"SkyPilot cannot use {name}: {plain(why_not).strip()}")
    yield Finding(verdict="ok", text=f"{name} takes the credentials; its network and images were not looked at")


def _aws(wanted: Check, resources: Any) -> Iterator[Finding]:
    region = resources.region
    yield Finding(verdict="ok", text=f"aws takes the credentials, for the account {_aws_account()}")
    if skypilot_config.get_nested(("aws", "remote_identity"), None) in _BUILT_IN_IDENTITIES:
        iam = aws.client("iam", region_name=region)
        try:
            iam.get_instance_profile(InstanceProfileName=_AWS_PROFILE)
        except iam.exceptions.NoSuchEntityException:
            yield Finding(verdict="note", text=f"the first launch makes the IAM role {_AWS_PROFILE}, if it may")
    ec2 = aws.client("ec2", region_name=region)
    if any(_aws_setting(region, key) for key in ("vpc_name", "subnet_names")):
        yield Finding(verdict="note", text="no dry run was made, since SkyPilot's config names a network")
        return
    defaults = ec2.describe_vpcs(Filters=[{"Name": "isDefault", "Values": ["true"]}])["Vpcs"]
    in_default = [{"Name": "vpc-id", "Values": [each["VpcId"] for each in defaults]}]
    if not defaults or not ec2.describe_subnets(Filters=in_default)["Subnets"]:
        raise RuntimeError(f"{region} has no default VPC with a subnet.")
    image_ids = None if resources.extract_docker_image() else resources.image_id
    image = resources.cloud._get_image_id(image_ids, region, resources.instance_type, False)
    try:
        ec2.run_instances(DryRun=True, ImageId=image, InstanceType=resources.instance_type, MinCount=1, MaxCount=1)
    except ec2.exceptions.ClientError as error:
        if error.response["Error"]["Code"] != "DryRunOperation":  # Which is how AWS says yes.
            raise
    yield Finding(verdict="ok", text=f"aws {region} allows a dry run of {resources.instance_type}")
    if not _has_quota(resources):
        yield Finding(verdict="note", text=f"aws {region} gives no quota for it, so other offers would be tried")


def _aws_account() -> str:
    return str(aws.client("sts", check_credentials=False).get_caller_identity()["Account"])


def _aws_setting(region: str, key: str) -> Any:
    return skypilot_config.get_effective_workspace_region_config(cloud="aws", region=region, keys=(key,))


def _has_quota(resources: Any) -> bool:
    try:
        return bool(resources.cloud.check_quota_available(resources))
    except Exception:  # Reading quotas takes a permission that a launch does without.
        return True


def _pods(wanted: Check, resources: Any) -> Iterator[Finding]:
    context = resources.region
    namespace = kubernetes_utils.get_namespace(context)

    def dry_run(container: dict[str, Any], **more: Any) -> None:
        containers = [container | {"name": "node", "image": "never-pulled"}]
        pod = {"metadata": {"generateName": "envfleet-check-"}, "spec": {"containers": containers, **more}}
        kubernetes.core_api(context).create_namespaced_pod(
            namespace, pod, dry_run="All", _request_timeout=kubernetes.API_TIMEOUT
        )

    # A namespace with a quota admits no pod that asks for nothing.
    size = resources.cloud.get_vcpus_mem_from_instance_type(resources.instance_type)
    requests: dict[str, Any] = {"resources": {"requests": {"cpu": str(size[0]), "memory": f"{size[1]}G"}}}
    dry_run(requests)
    yield Finding(verdict="ok", text=f"the namespace {namespace} of {context} admits a pod; no image was pulled")
    if wanted["sandbox"] != "none":
        asked = pod_config.FOR_SANDBOX["spec"]
        try:
            dry_run(requests | asked["containers"][0], volumes=asked["volumes"])
        except kubernetes.api_exception() as error:
            if wanted["sandbox"] == "required":
                raise
            words = causes.find([_text(error)])[1]
            if wanted["sandbox"] == "images":
                raise Refusal("sandbox", f"{words.rstrip('.')}.", pod_config.IMAGES_NEED) from None
            yield Finding(verdict="note", text=f"rollouts will be only partly confined, since {words}")
        else:
            yield Finding(verdict="ok", text="it grants what the sandbox needs")
    yield from (Finding(verdict="note", text=note) for note in _account_notes(context))


def _account_notes(context: str) -> list[str]:
    if pods.user_chose_account(context) or pods.make_service_account(context, dry_run=True):
        return []
    return [pods.NO_ACCOUNT]


def _text(error: Exception) -> str:
    return f"{type(error).__name__}: {plain(error)}"
