"""`python -m jaxlogreg`"""

from jaxlogreg.cli.main import main

if __name__ == "__main__":
    main()
