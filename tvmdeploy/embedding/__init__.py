"""Running a package inside this process, through libtvm_runner. Nothing here imports TVM."""
