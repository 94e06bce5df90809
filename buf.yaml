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
    ENUM_VALUE_PREFIX: *caffe-schema
    ENUM_VALUE_UPPER_SNAKE_CASE: *caffe-schema
    ENUM_ZERO_VALUE_SUFFIX: *caffe-schema
    FIELD_NOT_REQUIRED: *caffe-schema
breaking:
  use:
    - FILE
