# Follows docs/install.md in the official ROS containers, and runs test/launch.
name: ROS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  workspace:
    strategy:
      fail-fast: false
      matrix:
        distro: [foxy, humble, jazzy]
    runs-on: ubuntu-24.04
    container: ros:${{ matrix.distro }}
    timeout-minutes: 30
    env:
      DEBIAN_FRONTEND: noninteractive
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
        with:
          path: src/edgeyolo_ros
          persist-credentials: false

      - name: Update the signing key of the ROS snapshot repository
        # Foxy is end-of-life, so its image uses the snapshot repository, whose key in the image may have expired.
        if: matrix.distro == 'foxy'
        run: |
          gpg --batch --keyserver hkps://keyserver.ubuntu.com --recv-keys "$KEY"
          gpg --batch --export "$KEY" > /usr/share/keyrings/ros2-snapshots-archive-keyring.gpg
        env:
          KEY: 4B63CF8FDE49746E98FA01DDAD19BAB3CBF125EA

      - name: Install
        run: |
          apt-get update
          apt-get install -y python3-venv
          rosdep update --include-eol-distros
          rosdep install --from-paths src --ignore-src -y
          python3 -m venv --system-site-packages ~/edgeyolo-env
          # shellcheck source=/dev/null
          source ~/edgeyolo-env/bin/activate
          pip install --upgrade pip
          pip install -r src/edgeyolo_ros/requirements/runtime.txt "numpy<2"

      - name: Build and test, with and without --symlink-install
        run: |
          # shellcheck source=/dev/null
          source "/opt/ros/$ROS_DISTRO/setup.bash"
          # shellcheck source=/dev/null
          source ~/edgeyolo-env/bin/activate
          for option in "" --symlink-install; do
            rm -rf build install
            colcon build --packages-select edgeyolo_ros ${option:+"$option"}
            colcon test --packages-select edgeyolo_ros --event-handlers console_direct+ --return-code-on-test-failure
          done
