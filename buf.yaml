version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
    - COMMENT_RPC
    - COMMENT_FIELD
  # Caffe's text format spells these names, so they cannot be changed.
  ignore_only:
    COMMENT_FIELD: &caffe-schema [protos/outboard/caffe/v1/schema.proto]
    ENUM_FIRST_VALUE_ZERO: *caffe-schema
    ENUM_PASCAL_CASE: *caffe-schema
    ENUM_VALUE_UPPER_SNAKE_CASE: *caffe-schema
    FIELD_NOT_REQUIRED: *caffe-schema
    # Nor can those that the Open Inference Protocol fixes.
    RPC_REQUEST_RESPONSE_UNIQUE: &inference [protos/outboard/inference/v1/inference.proto]
    RPC_REQUEST_STANDARD_NAME: *inference
    ENUM_VALUE_PREFIX: &both
      - protos/outboard/caffe/v1/schema.proto
      - protos/outboard/inference/v1/inference.proto
    ENUM_ZERO_VALUE_SUFFIX: *both
breaking:
  use:
    - FILE
