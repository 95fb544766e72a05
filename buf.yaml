version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENT_FIELD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
breaking:
  use:
    - FILE
    - FIELD_WIRE_JSON_COMPATIBLE_CARDINALITY
  # A field may become `optional`, which changes neither the wire format nor JSON.
  except:
    - FIELD_SAME_CARDINALITY
