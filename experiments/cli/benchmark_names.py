"""The benchmarks' names, each with the networks whose trained weights it needs."""

NETWORKS = {
    **{name: [name] for name in ("resnet", "mobilenet", "vgg", "resnet20", "resnet56", "densenet100")},
    **{name: ["resnet56"] for name in ("resnet56-30", "resnet56-refit")},
    **{name: ["resnet20"] for name in ("agents", "ablation", "amc", "peers-resnet20", "finetune-resnet20", "gradual")},
    **{name: ["resnet56"] for name in ("peers-resnet56", "latency", "finetune-resnet56", "max-drop")},
    **{name: ["resnet56"] for name in ("sparse-1x1", "sparse-4x4", "workers-resnet56", "stopping")},
    **{name: ["resnet56"] for name in ("agents-resnet56", "agents-resnet56-deep")},
    "workers": ["resnet"],
    "reuse": ["resnet20", "resnet56"],
    **{name: [] for name in ("cost-model", "schedule", "scaling", "wall", "kills", "torchvision", "timm")},
    **{
        name: []
        for name in ("imagenet-resnet18", "imagenet-resnet50", "imagenet-mobilenet-refit", "imagenet-mobilenet")
    },
    **{name: [] for name in ("detector", "divergence", "reported", "analysis", "detection", "yolo", "detr")},
    **{name: [] for name in ("distilbert-50", "distilbert-20", "distilbert-25-refit", "distilgpt2", "smollm2")},
    **{name: [] for name in ("distilgpt2-refit", "smollm2-refit", "smollm2-uniform", "imagenet-deit", "families")},
    **{name: [] for name in ("agents-distilbert", "agents-distilgpt2", "reuse-distilbert", "workers-distilbert")},
}
SEEDS = 3
# This one measures small differences in accuracy, so it defaults to more seeds.
MORE_SEEDS = {"max-drop": 5}
