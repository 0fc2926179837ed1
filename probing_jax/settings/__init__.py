"""What a study is asked to do: the settings of each stage, which are also its flags, and flagfiles."""
