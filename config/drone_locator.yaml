# Locator parameters for drone.launch.py. Launch arguments and locator_params_file override them.
# See docs/drones.md.
/**:
  ros__parameters:
    mode: ground
    pose_source: tf
    world_frame: map
    # An autopilot's local origin is usually the takeoff point. Not used with a range input.
    ground_z_m: 0.0
    # Camera extrinsics in the body frame (x forward, y left, z up). Not used with pose_source: tf.
    mount_x_m: 0.0
    mount_y_m: 0.0
    mount_z_m: 0.0
    # mount_pitch_deg has no default here: pass the launch argument pitch_deg, or set it in locator_params_file.
    # Tiling lowers the result rate, and the marker lifetime must exceed the interval between results.
    marker_lifetime_s: 2.0
