name: ci

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/modelserver-dev/wheels
            ~/.cache/modelserver-dev/models
          key: ${{ runner.os }}-${{ hashFiles('requirements/llama-cpp.txt') }}
      - name: Make room for the images
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      # The tests' own cluster needs cgroup v1, which these runners lack. On kind, the tests that need it are skipped.
      - uses: helm/kind-action@v1
        with:
          cluster_name: kind
      - name: Load the images
        run: |
          make images
          kind load image-archive dist/operator.tar
          kind load image-archive dist/serving.tar
      - run: make test TESTS="tests --kubeconfig=$HOME/.kube/config"

  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    permissions:
      contents: read
      packages: write
    env:
      TOKEN: ${{ secrets.GITHUB_TOKEN }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the chart's version
        run: 'grep -x "version: ${GITHUB_REF_NAME#v}" charts/modelserver/Chart.yaml'
      - name: Make room for the CUDA image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - name: Log in
        run: |
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_ENV"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - run: make push CUDA=1 REGISTRY="$REGISTRY"
      - name: Publish the chart, pointing at those images
        run: |
          sed -i "s|^  registry: localhost$|  registry: $REGISTRY|" charts/modelserver/values.yaml
          helm package charts/modelserver --destination dist
          helm push dist/modelserver-*.tgz "oci://$REGISTRY/charts"
