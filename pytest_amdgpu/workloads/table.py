"""The workloads' names, for the pytest process, which imports no torch."""

TRAINED = ("mnist", "cifar_cnn", "resnet101", "vit", "gpt", "lstm", "unet", "detection")
INFERENCE_ONLY = ("matmul", "resnet18", "resnet50")
ALL = (*INFERENCE_ONLY, *TRAINED)

OPTIMIZERS = (
    *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "LBFGS", "Muon", "NAdam", "RAdam"),
    *("RMSprop", "Rprop", "SGD", "SparseAdam"),
)
WITHOUT_FOREACH = ("LBFGS", "Muon", "SparseAdam")
WITH_FUSED = ("Adagrad", "Adam", "AdamW", "SGD")
