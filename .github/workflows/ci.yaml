name: ci

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  # On a native build of llama.cpp, as `make run` and pip make it.
  quick:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/modelserver-dev/llama-cpp
            ~/.cache/modelserver-dev/models
          key: quick-${{ hashFiles('requirements/llama-cpp*.txt') }}
      - run: make test

  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade test builds earlier releases.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for the images
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      # The test cluster takes root. With CI=true, a test that lacks its set-up fails instead of being skipped.
      - run: sudo env CI=true "PATH=$PATH" make test-all test-upgrade

  # Publishes to a registry of its own, and installs from there.
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for the images
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: sudo env CI=true "PATH=$PATH" make test-release

  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [quick, all, release]
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    permissions:
      contents: write
      packages: write
    env:
      TOKEN: ${{ secrets.GITHUB_TOKEN }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the chart's version
        run: 'grep -x "version: ${GITHUB_REF_NAME#v}" charts/modelserver/Chart.yaml'
      - name: Make room for the CUDA image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: release
          create-args: kubernetes-helm=4 oras syft python=3.11
      - name: Publish the images, their SBOMs, the chart and the wheel
        shell: bash -el {0}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          make release CUDA=1 REGISTRY="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}"
      - name: Attach the files to a GitHub release
        run: GH_TOKEN=$TOKEN gh release create "$GITHUB_REF_NAME" --generate-notes dist/release/*
