# Copy to .gitlab-ci.yml, and add a pipeline schedule. It needs runners tagged gpus-1, gpus-2 and gpus-4.
stages: [matrix, collect]

default:
  image: python:3.12

.nightly:
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule" || $CI_PIPELINE_SOURCE == "web"

matrix:
  extends: .nightly
  stage: matrix
  parallel:
    matrix:
      - GPUS: ["1", "2", "4"]
  tags: [gpus-$GPUS]
  timeout: 2h
  variables:
    KVPROOF_EXTRAS: nightly,gpu
  script:
    - ci/nightly --name "gpus-$GPUS" --require-gpus "$GPUS" --out "kvproof-reports/gpus-$GPUS"
  artifacts:
    when: always
    expire_in: 1 week
    paths: [kvproof-reports]
    reports:
      junit: kvproof-reports/*/junit.xml

collect:
  extends: .nightly
  stage: collect
  when: always
  # One night at a time, so that each starts from the archive that the last one left.
  resource_group: kvproof-archive
  # A cache stays on its runner unless the runners share one. If yours do not, tag this job for a single runner.
  cache:
    key: kvproof-archive
    when: always
    paths: [kvproof-archive]
  script:
    - ci/collect kvproof-reports kvproof-archive kvproof-site gpus-1 gpus-2 gpus-4
  artifacts:
    when: always
    expire_in: 1 week
    paths: [kvproof-site]
