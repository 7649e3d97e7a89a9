from onnxpress.cli.commands import main

main(prog_name="onnxpress")
