"""The standard ONNX operators that onnxruntime's CUDA provider has kernels for at opset 18, with their types."""

# Operators on sequences list no tensor type.
_OPERATORS_BY_TYPES = {
    "": ("ConcatFromSequence SequenceEmpty"),
    "bool": ("And Not Or Xor"),
    "bool double float": ("IsInf"),
    "bool double float float16": ("Dropout IsNaN Pad"),
    "bool double float float16 int32 int64": ("Equal Greater GreaterOrEqual Less LessOrEqual"),
    "bool double float float16 int32 int64 int8 uint8": (
        "Cast Compress Concat ConstantOfShape Expand Flatten Gather GatherElements Identity If Loop Reshape "
        "ReverseSequence Scan ScatterElements ScatterND SequenceAt SequenceConstruct Shape Size Slice Split "
        "Squeeze Transpose Trilu Unsqueeze"
    ),
    "bool double float float16 int32 int64 uint8": ("Where"),
    "bool double float float16 int64": ("GatherND"),
    "bool float float16 int32 int64 uint8": ("NonZero"),
    "double float float16": (
        "ArgMax ArgMin AveragePool BatchNormalization Ceil Conv ConvTranspose Cos DepthToSpace Einsum Elu Erf "
        "Exp Floor Gemm GlobalAveragePool GlobalMaxPool HardSigmoid InstanceNormalization LRN "
        "LayerNormalization LeakyRelu Log LogSoftmax MatMul PRelu Reciprocal ReduceLogSum ReduceLogSumExp "
        "ReduceSumSquare Relu Round Selu Sigmoid Sin Softmax Softplus Softsign SpaceToDepth Sqrt Sum Tanh "
        "ThresholdedRelu"
    ),
    "double float float16 int32": ("GRU LSTM RNN ReduceL1 ReduceL2 ReduceMean ReduceProd"),
    "double float float16 int32 int64": ("CumSum Max Min Mod Pow ReduceSum Tile"),
    "double float float16 int32 int64 int8": ("Neg"),
    "double float float16 int32 int64 int8 uint8": ("Abs Add Div Mul ReduceMax ReduceMin Shrink Sign Sub TopK"),
    "double float float16 int32 uint8": ("Resize"),
    "double float float16 int64 int8 uint8": ("Clip MaxPool"),
    "double float int32 int64": ("EyeLike Range"),
    "float": ("GridSample"),
    "float float16 int32 int64": ("OneHot"),
    "int32 int64": ("SequenceErase SequenceInsert"),
    "int64": ("SequenceLength"),
}
CUDA_OPERATORS = {
    name: frozenset(types.split()) for types, names in _OPERATORS_BY_TYPES.items() for name in names.split()
}
