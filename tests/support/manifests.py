"""Manifests that both `run` and the API server must accept, and ones that both must refuse."""

SMOLLM2 = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"contextLength": 512, "maxConcurrency": 1, "resources": {"requests": {"cpu": "100m"}}}
NO_SOAK = {"soakSeconds": 0}


def manifest(name="test", **spec):
    return {
        "apiVersion": "modelserver.dev/v1alpha1",
        "kind": "ModelServer",
        "metadata": {"name": name},
        "spec": {"model": SMOLLM2, **spec},
    }


REMOTE = {"upstreams": [{"url": "https://example.com/v1/", "secretRef": {"name": "a", "key": "b"}}]}
ACCEPTED = [
    manifest(),
    manifest("1.long-name" + "x" * 240),
    manifest(model=" org/repo:q4_k_m\n"),
    manifest(model="hf://org/repo@v1/sub folder/a.gguf"),
    manifest(model="https://huggingface.co/org/repo/blob/main/a.gguf?download=true"),
    manifest(model="http://user:secret@[::1]:8080/a.gguf"),
    manifest(model="hf.co/unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL"),
    manifest(model="org/repo", quantization="UD-Q4_K_XL"),
    manifest(model="/models/a.gguf"),
    manifest(model="s3://bucket/my folder/", storage={"claimName": "mine"}),
    manifest(model="gs://bucket/a.gguf", inferencePool={}, commonMetadata={"labels": {"cost-center": "7"}}),
    manifest(model="az://container/folder", inferencePool={"endpointPicker": {"name": "picker", "port": 9002}}),
    manifest(model="pvc://claim", storage={"size": "5Gi", "storageClassName": "", "accessMode": "ReadWriteMany"}),
    manifest(model="oci://registry.example.com:5000/team/model:v1@sha256:" + "0" * 64),
    manifest(quantization=None, defaults={"system": None}, replicas=2.0),
    manifest(defaults={"temperature": 1, "topP": 0.5, "chatTemplateKwargs": {"any": [{"thing": 1}]}}),
    manifest(resources={"limits": {"cpu": 2, "memory": "1.5Gi", "nvidia.com/gpu": "1"}, "requests": {"cpu": "500m"}}),
    manifest(backend="llama-cpp", quantization="Q8_0", chatTemplate="chatml", engine={"speculation": False}),
    manifest(
        aliases=["gpt-4o", "org/name"], autoscaling={"minReplicas": 0, "maxReplicas": 1}, rollout={"drainSeconds": 0}
    ),
    manifest(model="@cf/meta/llama", backend="remote", remote=REMOTE),
    manifest(backend="sidecar", sidecar={"image": "engine:1", "args": ["$(MODEL_PATH)"]}, quantization="q8_0"),
    manifest(sharding={"workers": 2}),
    manifest(adapters=[{"name": "sql:v2", "model": "org/repo"}, {"name": "b", "model": "pvc://claim/b.gguf"}]),
    manifest(images={"allowedHosts": ["*", "*.example.com", "minio:9000", "[::1]"]}, task="transcribe"),
    manifest(resources={"claims": [{"name": "gpu"}]}, pod={"resourceClaims": [{"name": "gpu"}]}),
    manifest(
        rollout={
            "soakSeconds": 0,
            "canary": {"steps": [{"weight": 10, "seconds": 60}], "maxErrorPercent": 0.5},
            "checks": [{"name": "Capital", "request": {"messages": [{"content": "Hi"}]}, "matches": "(?i)paris"}],
        }
    ),
    manifest(chatTemplate="{{ messages }}", limits={"maxQueue": 0, "queueSeconds": 0.5}),
    manifest(
        pod={"labels": {"team": "a"}, "tolerations": [{"operator": "Exists"}], "imagePullSecrets": [{"name": "a"}]}
    ),
]

# Each with a word that the refusal must hold.
REFUSED = [
    (manifest(quantisation="q8_0"), "quantisation"),
    (manifest(engine={"thread": 2}), "thread"),
    (manifest(max_concurrency=2), "max_concurrency"),
    (manifest() | {"sepc": {}}, "sepc"),
    (manifest() | {"metadata": {"name": "a", "lables": {}}}, "lables"),
    (manifest() | {"spec": {}}, "model"),
    (manifest("Capitals"), "name"),
    (manifest(model=""), "model"),
    (manifest(model="just-a-word"), "model"),
    (manifest(model="ftp://host/a.gguf"), "model"),
    (manifest(model="hf://only-org"), "model"),
    (manifest(model="oci://Capitals"), "model"),
    (manifest(storage={}), "claimName"),
    (manifest(storage={"claimName": "mine", "accessMode": "ReadWriteMany"}), "claimName"),
    (manifest(model="https://me:pass#word@host/a.gguf"), "model"),
    (manifest(model=7), "model"),
    (manifest(backend="vllm"), "backend"),
    (manifest(backend="transformers", quantization="q8_0"), "quantization"),
    (manifest(replicas=-1), "replicas"),
    (manifest(replicas="2"), "replicas"),
    (manifest(replicas=1.5), "replicas"),
    (manifest(replicas=True), "replicas"),
    (manifest(engine={"speculation": "no"}), "speculation"),
    (manifest(defaults={"temperature": 3}), "temperature"),
    (manifest(limits={"queueSeconds": 0}), "queueSeconds"),
    (manifest(download={"sha256": "abc"}), "sha256"),
    (manifest(autoscaling={"minReplicas": 3, "maxReplicas": 2}), "minReplicas"),
    (manifest(autoscaling={}), "maxReplicas"),
    (manifest(rollout={"strategy": "BlueGreen"}), "strategy"),
    (manifest(rollout={"canary": {"steps": [{"weight": 101, "seconds": 1}]}}), "weight"),
    (manifest(rollout={"checks": [{"name": "a", "request": {}, "path": "/logs"}]}), "path"),
    (manifest(backend="remote"), "go together"),
    (manifest(sidecar={"image": "engine:1"}), "go together"),
    (manifest(backend="sidecar", sidecar={"image": "engine:1", "port": 8000}), "port"),
    (manifest(backend="remote", remote=REMOTE, quantization="q8_0"), "no weights"),
    (manifest(backend="remote", remote=REMOTE, chatTemplate="chatml"), "chatTemplate"),
    (manifest(backend="remote", remote={"upstreams": [{"url": "https://me:secret@example.com/v1"}]}), "url"),
    (manifest(backend="transformers", sharding={"workers": 2}), "sharding"),
    (manifest(sharding={"workers": 17}), "workers"),
    (manifest(adapters=[{"name": "a", "model": "org/repo"}] * 2), "same name"),
    (manifest(adapters=[{"name": "a/b", "model": "org/repo"}]), "name"),
    (manifest(adapters=[{"name": "a", "model": "just-a-word"}]), "model"),
    (manifest(adapters=[{"name": "a", "model": "org/repo"}], backend="remote", remote=REMOTE), "adapters need"),
    (manifest(adapters=[{"name": "a", "model": "org/repo"}], engine={"lora": False}), "engine.lora"),
    (manifest(images={"allowedHosts": ["https://example.com"]}), "allowedHosts"),
    (manifest(task="transcribe", backend="llama-cpp"), "transformers"),
    (manifest(auth={}), "secretRef"),
    (manifest(chatTemplate="llama3"), "chatTemplate"),
    (manifest(resources={"limits": {"memory": "2 GB"}}), "memory"),
    (manifest(resources={"limits": {"cpu": 0.5}}), "cpu"),
    (manifest(resources={"limits": {"cpu": -1}}), "cpu"),
    (manifest(pod={"labels": {"modelserver.dev/name": "other"}}), "modelserver.dev/"),
    (manifest(commonMetadata={"annotations": {"modelserver.dev/owner": "other"}}), "modelserver.dev/"),
    (manifest(inferencePool={"endpointPicker": {}}), "name"),
    (manifest(pod={"nodeSelector": {"gpu": True}}), "gpu"),
]
